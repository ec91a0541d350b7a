package watchgate

import "time"

func (c *Client) SetSilenceLimit(limit time.Duration) { c.transport.silence = limit }

// Hear notes a version as a trigger would.
func (t *Tracker) Hear(observer Observer, q Query, version string) {
	query, _ := t.client.resolve(q)
	t.conversation.update(func() { t.references.heardOf(observer, version, query.wire) })
}
