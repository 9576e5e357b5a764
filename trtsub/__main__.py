from trtsub.cli import main

main(prog_name="trtsub")
