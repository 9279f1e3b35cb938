from firesteel.cli import main

main(prog_name="firesteel")
