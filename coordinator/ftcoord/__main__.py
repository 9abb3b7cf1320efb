from ftcoord.cli import main

main()
