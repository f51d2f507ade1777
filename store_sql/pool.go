package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
)

const (
	connectTimeout = 5 * time.Second
	reconnectDelay = 250 * time.Millisecond
	// minReservedConns includes spares, because a *sql.DB at its limit gives the slot of a
	// broken connection to any waiting handler.
	minReservedConns = 4
)

// A connPool reserves connections of the application's *sql.DB. It returns none of
// them, so handlers that exhaust the *sql.DB cannot block claims or lease renewals, and
// the application never sees the store's session settings.
type connPool struct {
	db       *sql.DB
	initConn func(context.Context, *conn) error
	probeSQL string // fails on a connection that must be replaced
	minSize  int

	lifetimeCtx context.Context
	cancel      context.CancelFunc
	slots       chan struct{} // has a value for each connection that is open or opening
	slotFreed   chan struct{}
	idleTokens  chan struct{} // each value entitles its receiver to one call of popIdleConn

	mu sync.Mutex
	// idleConns is a stack, because a SQLite connection loses its page cache whenever another one writes.
	idleConns []*conn
}

// computePoolSize returns the number of db's connections that a store may reserve.
func computePoolSize(db *sql.DB) int {
	const maxSize = batch.MaxConnections + 1 // one for scans and sweeps
	if limit := db.Stats().MaxOpenConnections; limit > 0 {
		return min(maxSize, limit/2)
	}
	return maxSize
}

// openConnPool returns a pool that has reserved its minimum size, and grows to maxSize.
func openConnPool(ctx context.Context, db *sql.DB, maxSize int, initConn func(context.Context, *conn) error, probeSQL string) (*connPool, error) {
	p := &connPool{
		db: db, initConn: initConn, probeSQL: probeSQL, minSize: 1,
		slots: make(chan struct{}, maxSize), slotFreed: make(chan struct{}, 1), idleTokens: make(chan struct{}, maxSize),
	}
	if db.Stats().MaxOpenConnections > 0 {
		p.minSize = min(maxSize, minReservedConns)
	}
	p.lifetimeCtx, p.cancel = context.WithCancel(context.Background())
	if err := p.reserveMinSize(ctx); err != nil {
		p.close()
		return nil, err
	}
	go p.replenishConns()
	return p, nil
}

func (p *connPool) reserveMinSize(ctx context.Context) error {
	for len(p.slots) < p.minSize {
		select {
		case p.slots <- struct{}{}:
			if err := p.openConn(ctx); err != nil {
				return err
			}
		default: // acquireConn has taken the last slot
		}
	}
	return nil
}

// replenishConns restores the minimum size until the pool is closed.
func (p *connPool) replenishConns() {
	for p.lifetimeCtx.Err() == nil {
		select {
		case <-p.slotFreed:
			if p.reserveMinSize(p.lifetimeCtx) != nil { // the failure has freed a slot again
				time.Sleep(reconnectDelay)
			}
		case <-p.lifetimeCtx.Done():
		}
	}
}

// acquireConn returns an idle connection. A new connection is opened in the background,
// because ctx may allow a round trip but not a handshake, and another connection may
// become idle first.
func (p *connPool) acquireConn(ctx context.Context) (*conn, error) {
	if c := p.tryAcquireConn(); c != nil {
		return c, nil
	}
	openErrors := make(chan error, 1)
	slots := p.slots
	for {
		select {
		case slots <- struct{}{}:
			slots = nil
			go func() { openErrors <- p.openConn(p.lifetimeCtx) }()
		case err := <-openErrors:
			if err != nil {
				return nil, err
			}
			if c := p.tryAcquireConn(); c != nil {
				return c, nil
			}
			slots = p.slots // another caller has taken the new connection
		case <-p.idleTokens:
			return p.popIdleConn(), nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-p.lifetimeCtx.Done():
			return nil, batch.ErrClosed
		}
	}
}

// tryAcquireConn returns nil if no connection is idle.
func (p *connPool) tryAcquireConn() *conn {
	select {
	case <-p.idleTokens:
		return p.popIdleConn()
	default:
		return nil
	}
}

func (p *connPool) popIdleConn() *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.idleConns[len(p.idleConns)-1]
	p.idleConns = p.idleConns[:len(p.idleConns)-1]
	return c
}

func (p *connPool) acquireIdleConns() (conns []*conn) {
	for c := p.tryAcquireConn(); c != nil; c = p.tryAcquireConn() {
		conns = append(conns, c)
	}
	return conns
}

// openConn adds an idle connection. The caller has taken its slot.
func (p *connPool) openConn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	sqlConn, err := p.db.Conn(ctx)
	if err != nil {
		p.freeSlot()
		return err
	}
	c := &conn{Conn: sqlConn, prepared: map[preparedKey]*sql.Stmt{}}
	if err := p.initConn(ctx, c); err != nil {
		p.discardConn(c)
		return err
	}
	p.releaseConn(c)
	return nil
}

func (p *connPool) releaseConn(c *conn) {
	p.mu.Lock()
	p.idleConns = append(p.idleConns, c)
	p.mu.Unlock()
	p.idleTokens <- struct{}{}
	if p.lifetimeCtx.Err() != nil {
		p.close()
	}
}

func (p *connPool) discardConn(c *conn) {
	c.closeStatements()
	closeDriverConn(c.Conn)
	p.freeSlot()
}

func (p *connPool) freeSlot() {
	<-p.slots
	select {
	case p.slotFreed <- struct{}{}:
	default:
	}
}

// withConn calls use with a connection. If use fails, that connection and the idle ones are
// not used again until they pass a probe, because a restart, a failover or a firewall
// breaks them all. Closing them instead would lose the spares, and overload a slow server.
func (p *connPool) withConn(ctx context.Context, use func(*conn) error) error {
	c, err := p.acquireConn(ctx)
	if err != nil {
		return err
	}
	if err := use(c); err != nil {
		c.closeStatements() // the server may have invalidated one
		for _, suspect := range append(p.acquireIdleConns(), c) {
			go p.probeConn(suspect)
		}
		return err
	}
	p.releaseConn(c)
	return nil
}

// probeConn releases c if it executes probeSQL, and otherwise discards it.
func (p *connPool) probeConn(c *conn) {
	ctx, cancel := context.WithTimeout(p.lifetimeCtx, connectTimeout)
	defer cancel()
	if _, err := c.ExecContext(ctx, p.probeSQL); err != nil {
		p.discardConn(c)
		return
	}
	p.releaseConn(c)
}

// close discards the idle connections, and each of the others when it is released.
func (p *connPool) close() {
	p.cancel()
	for _, c := range p.acquireIdleConns() {
		p.discardConn(c)
	}
}

// closeDriverConn closes c instead of returning it to its *sql.DB.
func closeDriverConn(c *sql.Conn) {
	_ = c.Raw(func(any) error { return driver.ErrBadConn })
}
