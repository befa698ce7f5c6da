"""Process groups, launching, signals and the watchdog."""
