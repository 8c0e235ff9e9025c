"""From files, the Hub and Python objects to rows."""
