package watchgate

import "time"

func (c *Client) SetHeartbeatTimeout(limit time.Duration) { c.transport.heartbeatTimeout = limit }

// RecordVersion records a version as a trigger would.
func (t *Tracker) RecordVersion(observer Observer, q Query, version string) {
	query, _ := t.client.resolve(q)
	t.stream.update(func() { t.references.recordVersion(observer, version, query.wire) })
}
