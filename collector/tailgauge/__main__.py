from tailgauge.cli.main import main

main()
