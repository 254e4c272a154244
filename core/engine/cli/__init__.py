"""The `engine` command. A command imports torch only once it runs, so that help is immediate."""
