package watchgate

import "time"

func (c *Client) SetSilenceLimit(limit time.Duration) { c.transport.silence = limit }
