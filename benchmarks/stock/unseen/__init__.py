"""Models of other architectures, held out to measure the rate of false alarms."""
