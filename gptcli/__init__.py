"""gptcli."""
