"""Devices, their dtypes, their memory and their self-tests. Only this package knows vendors and operating systems."""
