package testenv

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"watchgate/internal/widget"
)

// Widgets is a custom resource of one test, whose schema takes any size.
type Widgets struct {
	Resource schema.GroupVersionResource
	// Scheme has it and the built-in types.
	Scheme  *runtime.Scheme
	cluster *Cluster
}

// DefineWidgets makes the definition, and waits until it is served.
func (c *Cluster) DefineWidgets() *Widgets {
	version := schema.GroupVersion{Group: c.Namespace + ".test", Version: "v1"}
	var definition unstructured.Unstructured
	Check(c.t, definition.UnmarshalJSON(fmt.Appendf(nil, `{
		"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.%[1]s"},
		"spec": {"group": %[1]q, "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"},
			"versions": [{"name": "v1", "served": true, "storage": true,
				"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`, version.Group)))
	definitions := schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	_, err := c.Dynamic.Resource(definitions).Create(c.t.Context(), &definition, metav1.CreateOptions{})
	Check(c.t, err)

	w := &Widgets{Resource: version.WithResource("widgets"), Scheme: runtime.NewScheme(), cluster: c}
	Check(c.t, scheme.AddToScheme(w.Scheme))
	w.Scheme.AddKnownTypes(version, &widget.Widget{}, &widget.WidgetList{})
	metav1.AddToGroupVersion(w.Scheme, version)
	Eventually(c.t, "widgets are served", func() bool {
		_, err := c.Discovery().ServerResourcesForGroupVersion(version.String())
		return err == nil
	})
	return w
}

// Apply creates or changes a widget, and returns its resourceVersion.
func (w *Widgets) Apply(namespace, name string, size any) string {
	applied, err := w.cluster.Dynamic.Resource(w.Resource).Namespace(namespace).Apply(w.cluster.t.Context(), name, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": w.Resource.GroupVersion().String(), "kind": "Widget",
		"metadata": map[string]any{"name": name}, "spec": map[string]any{"size": size},
	}}, metav1.ApplyOptions{FieldManager: "test"})
	Check(w.cluster.t, err)
	return applied.GetResourceVersion()
}
