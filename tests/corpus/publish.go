// Publish writes $MNT/report by a rename. With an argument it syncs the file first.
package main

import (
	"log"
	"os"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func publish(mended bool) {
	draft, err := os.Create("draft")
	must(err)
	_, err = draft.WriteString("done\n")
	must(err)
	if mended {
		must(draft.Sync())
	}
	must(draft.Close())
	must(os.Rename("draft", "report"))
}

func main() {
	must(os.Chdir(os.Getenv("MNT")))
	publish(len(os.Args) > 1)
}
