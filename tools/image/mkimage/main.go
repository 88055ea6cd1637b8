// Command mkimage packs built programs into ambientd's image. `make image` runs it.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"path/filepath"

	"github.com/ambientd/ambientd/tools/image"
)

func main() {
	name := flag.String("name", "", "the image's full name, with its tag")
	version := flag.String("version", "dev", "the version to put in its labels")
	out := flag.String("o", "", "the archive to write")
	flag.Parse()
	if *name == "" || *out == "" || flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: mkimage -name NAME:TAG -o FILE DIR/ARCH...")
		os.Exit(2)
	}
	archive := image.Archive{Names: []string{*name}}
	for _, dir := range flag.Args() {
		archive.Images = append(archive.Images, image.Ambientd(dir, filepath.Base(dir), *version))
	}
	var buf bytes.Buffer
	err := archive.Write(&buf)
	if err == nil {
		err = os.WriteFile(*out, buf.Bytes(), 0o644)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "mkimage:", err)
		os.Exit(1)
	}
	fmt.Printf("wrote %s to %s (%d MB)\n", *name, *out, buf.Len()>>20)
}
