from fleetps.cli import main

main()
