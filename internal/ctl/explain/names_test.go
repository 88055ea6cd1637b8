package explain

import "testing"

func FuzzParseName(f *testing.F) {
	for _, seed := range []string{"web", "shop/db:5432", "svc/shop/db", "db.shop:80", "10.0.0.1:80", "[::1]:80", "fd00::5", "a/b/c", "/", ":", "db:0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		n, err := parseName(text, "default")
		if err == nil && (n.namespace == "" || (n.name == "") != n.address.IsValid()) {
			t.Errorf("%q is accepted as %+v, which is not one name or one address", text, n)
		}
	})
}
