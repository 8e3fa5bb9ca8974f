from gptcli.cli.main import main

main()
