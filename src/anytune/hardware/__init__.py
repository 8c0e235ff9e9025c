"""What the device is and which dtypes suit it. Only this package knows vendors and operating systems."""
