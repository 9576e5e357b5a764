"""What `trtsub exec` needs in the processes of the program that it runs."""
