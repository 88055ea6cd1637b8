// Package page reads the answers of the parts' own HTTP pages.
package page

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// Read returns the body. A page that the server lacks, as ztunnel does some, is errors.ErrUnsupported.
func Read(response *http.Response) ([]byte, error) {
	address := response.Request.URL
	if response.StatusCode == http.StatusNotFound {
		return nil, fmt.Errorf("%s answered %s: %w", address, response.Status, errors.ErrUnsupported)
	}
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s: %.200s", address, response.Status, bytes.TrimSpace(body))
	}
	return body, err
}
