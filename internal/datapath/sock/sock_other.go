//go:build !linux

package sock

import "errors"

// SetMark fails, since only Linux has packet marks.
func SetMark(_, _ int) error { return errors.New("a packet mark needs Linux") }
