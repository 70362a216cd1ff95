from bigglm.cli import main

main()
