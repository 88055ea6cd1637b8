package ambient

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"

	"github.com/ambientd/ambientd/internal/testkit/expect"
)

// fakeAPI is as much of an API server as the agent uses, with faults that a real one cannot be asked for.
type fakeAPI struct {
	t          *testing.T
	kubeconfig string

	mu      sync.Mutex
	changed *sync.Cond
	objects map[string][]byte // by "resource/namespace/name"
	history []change
	events  []corev1.Event
	// fault may answer a request with a status code, or with hang to hold it until the fault is lifted.
	fault func(r *http.Request) int
	// lagging resources send no watch events until they catch up.
	lagging map[string]bool
}

const hang = -1

type change struct {
	key, kind string
	object    []byte
}

var apiKinds = map[string]schema.GroupVersionKind{
	"pods":       {Version: "v1", Kind: "Pod"},
	"namespaces": {Version: "v1", Kind: "Namespace"},
	"nodes":      {Version: "v1", Kind: "Node"},
	"daemonsets": {Group: "apps", Version: "v1", Kind: "DaemonSet"},
}

func newFakeAPI(t *testing.T) *fakeAPI {
	a := &fakeAPI{t: t, objects: map[string][]byte{}, lagging: map[string]bool{}, kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	a.changed = sync.NewCond(&a.mu)
	server := httptest.NewServer(a)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	expect.NoError(t, os.WriteFile(a.kubeconfig, fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Config","current-context":"c",
		"contexts":[{"name":"c","context":{"cluster":"c"}}],"clusters":[{"name":"c","cluster":{"server":%q}}]}`, server.URL), 0o600))
	return a
}

func (a *fakeAPI) locked(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
	a.changed.Broadcast()
}

func (a *fakeAPI) setFault(fault func(*http.Request) int) { a.locked(func() { a.fault = fault }) }

// failAll answers every new request with code. Watches that are open stay open.
func (a *fakeAPI) failAll(code int) { a.setFault(func(*http.Request) int { return code }) }

func (a *fakeAPI) lag(resource string, lagging bool) {
	a.locked(func() { a.lagging[resource] = lagging })
}

func (a *fakeAPI) put(resource string, object metav1.Object) {
	data, err := json.Marshal(object)
	expect.NoError(a.t, err)
	a.locked(func() { a.store(resource+"/"+object.GetNamespace()+"/"+object.GetName(), data) })
}

// patch applies a JSON merge patch.
func (a *fakeAPI) patch(key, patch string) {
	a.t.Helper()
	var err error
	a.locked(func() {
		var data []byte
		if data, err = jsonpatch.MergePatch(a.objects[key], []byte(patch)); err == nil {
			a.store(key, data)
		}
	})
	expect.NoError(a.t, err)
}

func (a *fakeAPI) remove(key string) { a.locked(func() { a.removeLocked(key) }) }

func (a *fakeAPI) removeLocked(key string) {
	a.store(key, a.objects[key])
	a.history[len(a.history)-1].kind = "DELETED"
	delete(a.objects, key)
}

func (a *fakeAPI) store(key string, data []byte) {
	var object unstructured.Unstructured
	_ = json.Unmarshal(data, &object.Object)
	resource, _, _ := strings.Cut(key, "/")
	object.SetGroupVersionKind(apiKinds[resource])
	object.SetResourceVersion(strconv.Itoa(len(a.history) + 1))
	kind := "MODIFIED"
	if a.objects[key] == nil {
		kind = "ADDED"
	}
	a.objects[key], _ = json.Marshal(object.Object)
	a.history = append(a.history, change{key, kind, a.objects[key]})
}

// get decodes an object into out, and reports whether it exists.
func (a *fakeAPI) get(key string, out metav1.Object) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return json.Unmarshal(a.objects[key], out) == nil
}

// messages returns the messages of the Events with a reason on the named object.
func (a *fakeAPI) messages(name, reason string) (messages []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, event := range a.events {
		if event.InvolvedObject.Name == name && event.Reason == reason {
			messages = append(messages, event.Message)
		}
	}
	return messages
}

func (a *fakeAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	parts := strings.Split(strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, "/api/v1/"), "/apis/apps/v1/"), "/")
	namespace := ""
	if len(parts) > 2 && parts[0] == "namespaces" {
		namespace, parts = parts[1], parts[2:]
	}
	parts = append(parts, "", "")
	resource, name, subresource := parts[0], parts[1], parts[2]
	key := resource + "/" + namespace + "/" + name

	go func() {
		<-r.Context().Done()
		a.locked(func() {})
	}()
	w.Header().Set("Content-Type", "application/json")
	a.mu.Lock()
	defer a.mu.Unlock()
	defer a.changed.Broadcast()
	for a.fault != nil {
		code := a.fault(r)
		if code == 0 {
			break
		}
		if code != hang || r.Context().Err() != nil {
			refuse(w, max(code, http.StatusBadRequest))
			return
		}
		a.changed.Wait()
	}

	switch {
	case resource == "events":
		a.recordEvent(w, r, body)
	case r.URL.Query().Get("watch") == "true":
		a.watch(w, r, resource)
	case name == "":
		items := []json.RawMessage{}
		for key, object := range a.objects {
			if strings.HasPrefix(key, resource+"/") {
				items = append(items, object)
			}
		}
		_ = json.NewEncoder(w).Encode(map[string]any{
			"apiVersion": apiKinds[resource].GroupVersion().String(), "kind": apiKinds[resource].Kind + "List",
			"metadata": map[string]string{"resourceVersion": strconv.Itoa(len(a.history))}, "items": items,
		})
	case a.objects[key] == nil:
		refuse(w, http.StatusNotFound)
	case subresource == "eviction":
		a.removeLocked(key)
		_, _ = io.WriteString(w, `{"kind":"Status","apiVersion":"v1","status":"Success"}`)
	case r.Method == http.MethodPatch:
		var have, patch metav1.PartialObjectMetadata
		_, _ = json.Unmarshal(a.objects[key], &have), json.Unmarshal(body, &patch)
		if patch.UID != "" && patch.UID != have.UID {
			refuse(w, http.StatusConflict)
			return
		}
		merged, _ := jsonpatch.MergePatch(a.objects[key], body)
		a.store(key, merged)
		fallthrough
	default:
		_, _ = w.Write(a.objects[key])
	}
}

func refuse(w http.ResponseWriter, code int) {
	status := apierrors.NewGenericServerResponse(code, "", schema.GroupResource{}, "", "", 0, false).ErrStatus
	status.Kind, status.APIVersion = "Status", "v1"
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(status)
}

func (a *fakeAPI) recordEvent(w http.ResponseWriter, r *http.Request, body []byte) {
	if r.Method != http.MethodPost {
		refuse(w, http.StatusNotFound) // A repeat is then created anew, and so can be counted.
		return
	}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.Event{})
	var event corev1.Event
	if _, _, err := serializer.NewCodecFactory(scheme).UniversalDeserializer().Decode(body, nil, &event); err != nil {
		a.t.Errorf("decode an event: %v", err)
	}
	a.events = append(a.events, event)
	_, _ = io.WriteString(w, `{"kind":"Event","apiVersion":"v1"}`)
}

func (a *fakeAPI) watch(w http.ResponseWriter, r *http.Request, resource string) {
	var pending []byte
	add := func(kind string, object []byte) {
		pending = fmt.Appendf(pending, `{"type":%q,"object":%s}`+"\n", kind, object)
	}
	next, _ := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	if r.URL.Query().Get("sendInitialEvents") == "true" {
		next = len(a.history)
		for key, object := range a.objects {
			if strings.HasPrefix(key, resource+"/") {
				add("ADDED", object)
			}
		}
		add("BOOKMARK", fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,"metadata":{"resourceVersion":"%d","annotations":{%q:"true"}}}`,
			apiKinds[resource].GroupVersion(), apiKinds[resource].Kind, next, metav1.InitialEventsAnnotationKey))
	}
	for r.Context().Err() == nil {
		a.mu.Unlock()
		_, _ = w.Write(pending)
		w.(http.Flusher).Flush()
		a.mu.Lock()
		for (next == len(a.history) || a.lagging[resource]) && r.Context().Err() == nil {
			a.changed.Wait()
		}
		pending = nil
		for change := range slices.Values(a.history[next:]) {
			if strings.HasPrefix(change.key, resource+"/") {
				add(change.kind, change.object)
			}
		}
		next = len(a.history)
	}
}
