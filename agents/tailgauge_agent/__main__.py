from tailgauge_agent.cli import main

main()
