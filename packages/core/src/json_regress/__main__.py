from json_regress.cli.main import main

if __name__ == "__main__":
    main()
