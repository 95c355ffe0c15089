from megabench.cli import main

main()
