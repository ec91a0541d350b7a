// Package health carries the state of a ListerWatcher's watch to ctrlcache, past client-go's
// interfaces, which have no place for it.
package health

import "context"

type key struct{}

// WithReporter makes a watch with this context report each problem, and nil once it is live.
func WithReporter(ctx context.Context, report func(error)) context.Context {
	return context.WithValue(ctx, key{}, report)
}

// Report calls the context's reporter, if it has one.
func Report(ctx context.Context, problem error) {
	if report, ok := ctx.Value(key{}).(func(error)); ok {
		report(problem)
	}
}
