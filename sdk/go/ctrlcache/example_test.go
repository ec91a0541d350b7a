package ctrlcache_test

import (
	"log"

	ctrl "sigs.k8s.io/controller-runtime"

	"watchgate"
	"watchgate/ctrlcache"
)

func ExampleNew() {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		NewCache: ctrlcache.New("watchgate.watchgate.svc:7443", watchgate.WithCAFile("/etc/watchgate/ca.crt")),
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := mgr.AddReadyzCheck("watchgate", ctrlcache.Healthz(mgr.GetCache())); err != nil {
		log.Fatal(err)
	}
}
