from foredraft.cli.main import main

main()
