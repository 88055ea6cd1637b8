// Package charts holds the Helm chart, for programs that install ambientd.
package charts

import (
	"embed"
	"io/fs"
)

//go:embed all:ambientd
var files embed.FS

// Ambientd returns the chart's files, with Chart.yaml at the root.
func Ambientd() fs.FS {
	chart, err := fs.Sub(files, "ambientd")
	if err != nil {
		panic(err) // only an invalid path fails
	}
	return chart
}
