from ftworker.cli import main

main()
