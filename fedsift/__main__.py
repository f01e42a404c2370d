from fedsift.cli import main

main()
