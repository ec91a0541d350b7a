package watchgate

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// WaitUntil waits until one object's state meets a condition, and returns that state. Nil means that
// the object does not exist. It may meet the condition already, but a stale cache is not taken as proof.
//
// The query needs a name, and a namespace if the kind has them. A state that does not decode is an
// error, and so is a match in more than one namespace.
func (c *Client) WaitUntil(ctx context.Context, q Query, condition func(runtime.Object) bool) (runtime.Object, error) {
	if q.Name == "" {
		return nil, newError(ReasonInvalidQuery, "name: waiting for an object needs its name")
	}
	ctx, cancel := c.transport.bind(ctx)
	defer cancel()
	var object runtime.Object
	synced, last := false, Condition{State: Live}
	for event := range c.Events(ctx, q) {
		switch event.Type {
		case Error:
			return nil, event.Err
		case Added, Modified:
			if event.Type == Added && object != nil && last.State == Live {
				return nil, newError(ReasonInvalidQuery, "namespace: %q is in more than one", q.Name)
			}
			object = event.Object
		case Deleted:
			// A new snapshot may add the object in one namespace before it deletes it in another.
			if object != nil && object.(metav1.Object).GetUID() == event.Object.(metav1.Object).GetUID() {
				object = nil
			}
		case Synced:
			synced = true
		case ConditionChanged:
			last = event.Condition
			synced = synced && last.State != Pending
		default:
			continue
		}
		// An object that seems absent may be in a namespace that is left out.
		if synced && last.State == Live && (object != nil || last.healthy()) && condition(object) {
			return object, nil
		}
	}
	return nil, context.Cause(ctx)
}
