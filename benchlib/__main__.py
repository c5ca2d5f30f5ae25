from benchlib.cli.main import main

main()
