from fairseq_moe.cli.main import main

main()
