from rnn_jax.cli.main import main

main()
