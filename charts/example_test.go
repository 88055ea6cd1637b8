package charts_test

import (
	"fmt"
	"io/fs"

	"github.com/ambientd/ambientd/charts"
)

func ExampleAmbientd() {
	fmt.Println(fs.Glob(charts.Ambientd(), "templates/_*"))
	// Output: [templates/_agent.tpl templates/_helpers.tpl templates/_pod.tpl] <nil>
}
