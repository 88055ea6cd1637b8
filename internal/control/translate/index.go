package translate

import (
	"maps"
	"slices"
)

// table holds objects by namespace and name.
type table[T any] map[string]map[string]T

func (t table[T]) get(r ref) T { return t[r.namespace][r.name] }

// swap stores o, or removes the object if present is false. It returns the
// object that was there and the one that is there now.
func (t *table[T]) swap(r ref, o T, present bool) (before, after T) {
	before = t.get(r)
	if !present {
		delete((*t)[r.namespace], r.name)
		if len((*t)[r.namespace]) == 0 {
			delete(*t, r.namespace)
		}
		return before, after
	}
	if *t == nil {
		*t = table[T]{}
	}
	if (*t)[r.namespace] == nil {
		(*t)[r.namespace] = map[string]T{}
	}
	(*t)[r.namespace][r.name] = o
	return before, o
}

// sorted returns the objects by namespace and name.
func (t table[T]) sorted() (objects []T) {
	for _, namespace := range slices.Sorted(maps.Keys(t)) {
		for _, name := range slices.Sorted(maps.Keys(t[namespace])) {
			objects = append(objects, t[namespace][name])
		}
	}
	return objects
}

// index holds a short list of values for each key.
type index[K, V comparable] map[K][]V

// update adds one v under k, or removes one.
func (x *index[K, V]) update(k K, v V, add bool) {
	if *x == nil {
		*x = index[K, V]{}
	}
	values := (*x)[k]
	if add {
		values = append(values, v)
	} else if i := slices.Index(values, v); i >= 0 {
		values = slices.Delete(values, i, i+1)
	}
	(*x)[k] = values
	if len(values) == 0 {
		delete(*x, k)
	}
}

// matcher finds the selectors that match a set of labels without trying each
// one. A selector is filed under one of its pairs, the least used so far, so a
// label that every selector shares costs nothing.
type matcher[V comparable] struct {
	filed     index[labelPair, V]
	selectors map[V]filedSelector
}

type labelPair struct{ namespace, key, value string }

type filedSelector struct {
	under  labelPair
	labels map[string]string
}

// add ignores an empty selector.
func (m *matcher[V]) add(v V, namespace string, selector map[string]string) {
	if len(selector) == 0 {
		return
	}
	var best labelPair
	for key, value := range selector {
		if pair := (labelPair{namespace, key, value}); best.key == "" || len(m.filed[pair]) < len(m.filed[best]) {
			best = pair
		}
	}
	if m.selectors == nil {
		m.selectors = map[V]filedSelector{}
	}
	m.selectors[v] = filedSelector{best, selector}
	m.filed.update(best, v, true)
}

func (m *matcher[V]) remove(v V) {
	if s, ok := m.selectors[v]; ok {
		m.filed.update(s.under, v, false)
		delete(m.selectors, v)
	}
}

// match returns the values in no particular order.
func (m *matcher[V]) match(namespace string, labels map[string]string) (out []V) {
	if len(m.selectors) == 0 {
		return nil
	}
	for key, value := range labels {
		for _, v := range m.filed[labelPair{namespace, key, value}] {
			if selects(m.selectors[v].labels, labels) {
				out = append(out, v)
			}
		}
	}
	return out
}

// selects reports whether a selector is not empty and matches.
func selects(selector, labels map[string]string) bool {
	for key, want := range selector {
		if got, ok := labels[key]; !ok || got != want {
			return false
		}
	}
	return len(selector) > 0
}

// firstLabel returns the value of the first key that is present.
func firstLabel(labels map[string]string, fallback string, keys ...string) string {
	for _, key := range keys {
		if value, ok := labels[key]; ok {
			return value
		}
	}
	return fallback
}
