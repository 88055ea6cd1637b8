package xds

// Additions to delta xDS between ambientd's own proxy and control. Istio's parts neither ask for them nor send them.
const (
	// ExtensionsKey is the node metadata with which a client asks for the additions. Its value is "1".
	ExtensionsKey = "AMBIENTD_XDS"

	// MoreSuffix ends the nonce of a response that is continued by the next one of its type.
	// Splitting a large push bounds the memory that the client needs for it.
	MoreSuffix = "+"

	// TrustType is pushed without a subscription and has no resources. Its nonce is the CA's generation,
	// and the client acknowledges it once all its certificates are of that generation.
	TrustType = "type.googleapis.com/ambientd.v1.Trust"
)
