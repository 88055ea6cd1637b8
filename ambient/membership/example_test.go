package membership_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/ambient/membership"
)

func ExamplePolicy_Decide() {
	shop := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
		Name:   "shop",
		Labels: map[string]string{membership.ModeLabel: membership.ModeAmbient},
	}}
	web := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}

	fmt.Println(membership.Default().Decide(web, shop).Member)
	web.Spec.HostNetwork = true
	fmt.Println(membership.Default().Decide(web, shop).Detail)
	// Output:
	// true
	// the pod uses the host's network
}
