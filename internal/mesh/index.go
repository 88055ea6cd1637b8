package mesh

import (
	"hash/maphash"
	"iter"
	"slices"
)

const (
	fanoutBits = 4
	fanout     = 1 << fanoutBits
	leafSize   = 128
	hashBits   = 32
)

// index is a persistent multimap from a hash to records. It stores no keys:
// a caller compares each record found with the key that it wants.
//
// An edit copies the path to one leaf, unless the same transaction has already
// copied it, so earlier snapshots never change. The nil index is empty.
type index[V comparable] struct {
	owner    uint64 // the transaction that may edit this node in place
	children *[fanout]*index[V]
	hashes   []uint32
	values   []V
}

func hashOf[K comparable](seed maphash.Seed, key K) uint32 {
	return uint32(maphash.Comparable(seed, key))
}

// find yields the records stored under hash.
func (n *index[V]) find(hash uint32) iter.Seq[V] {
	return func(yield func(V) bool) {
		leaf := n.leaf(hash)
		if leaf == nil {
			return
		}
		for i, h := range leaf.hashes {
			if h == hash && !yield(leaf.values[i]) {
				return
			}
		}
	}
}

func (n *index[V]) leaf(hash uint32) *index[V] {
	for ; n != nil && n.children != nil; hash >>= fanoutBits {
		n = n.children[hash%fanout]
	}
	return n
}

// all is an iter.Seq over every record.
func (n *index[V]) all(yield func(V) bool) { n.walk(yield) }

func (n *index[V]) walk(yield func(V) bool) bool {
	if n == nil {
		return true
	}
	if n.children != nil {
		for _, child := range n.children {
			if !child.walk(yield) {
				return false
			}
		}
	}
	for _, v := range n.values {
		if !yield(v) {
			return false
		}
	}
	return true
}

func (n *index[V]) editable(tx uint64) *index[V] {
	switch {
	case n == nil:
		return &index[V]{owner: tx}
	case n.owner == tx:
		return n
	case n.children != nil:
		children := *n.children
		return &index[V]{owner: tx, children: &children}
	}
	return &index[V]{owner: tx, hashes: slices.Clone(n.hashes), values: slices.Clone(n.values)}
}

// set returns the index with v stored under hash, or with it removed.
func (n *index[V]) set(tx uint64, hash uint32, v V, present bool) *index[V] {
	if present {
		return n.insert(tx, hash, v, 0)
	}
	return n.remove(tx, hash, v, 0)
}

func (n *index[V]) insert(tx uint64, hash uint32, v V, shift uint) *index[V] {
	n = n.editable(tx)
	if n.children == nil {
		if len(n.values) < leafSize || shift == hashBits {
			n.hashes, n.values = append(n.hashes, hash), append(n.values, v)
			return n
		}
		hashes, values := n.hashes, n.values
		*n = index[V]{owner: tx, children: new([fanout]*index[V])}
		for i, h := range hashes {
			n.insert(tx, h, values[i], shift)
		}
	}
	child := &n.children[hash>>shift%fanout]
	*child = (*child).insert(tx, hash, v, shift+fanoutBits)
	return n
}

func (n *index[V]) remove(tx uint64, hash uint32, v V, shift uint) *index[V] {
	n = n.editable(tx)
	if n.children != nil {
		child := &n.children[hash>>shift%fanout]
		*child = (*child).remove(tx, hash, v, shift+fanoutBits)
		if *n.children == [fanout]*index[V]{} {
			return nil
		}
		return n
	}
	for i, h := range n.hashes {
		if h == hash && n.values[i] == v {
			n.hashes, n.values = slices.Delete(n.hashes, i, i+1), slices.Delete(n.values, i, i+1)
			break
		}
	}
	if len(n.values) == 0 {
		return nil
	}
	return n
}
