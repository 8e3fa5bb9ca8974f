"""The programs that gptcli is compared with. Those in Python run through `measuring.call`."""
