"""Sources of events: the simulator and the log publisher."""
