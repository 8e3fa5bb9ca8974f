"""From a prompt to text: the one decode loop and its stopping rules."""
