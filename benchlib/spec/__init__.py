"""What is asked for and what comes back: plain values that every other part shares."""
