"""Takes samples: the clock, the warm-up, the loop of turns and the disturbance flag."""
