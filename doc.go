// Package idempotency makes net/http APIs safe to retry.
//
// A client whose call times out cannot tell whether the server completed it. If it
// sends an Idempotency-Key header, it can retry: for one caller and one key, a
// request succeeds at most once, and every retry receives the first response or an
// accurate [Error]. This holds across replicas, client timeouts, store outages and
// kill -9, as long as the store retains the writes that it acknowledged.
//
// Start with [New] and [Middleware.Handler]. The stores are in the packages
// store_memory, store_redis, store_postgres and store_sql.
//
// # Terms
//
// A scope identifies a caller, and a key identifies one of its requests. The store
// holds one record per scope and key. A run is one execution of the handler. It owns
// the record through a lease, which it renews until the handler returns. A replay is
// a stored response that is sent again.
//
// # Failures
//
// A failure that the handler chose, such as a 400 or 500, releases the key, and a
// retry runs the handler again. A failure that may have followed the effect, such as
// a panic or a 504, leaves the outcome unknown, and retries are rejected. A handler
// overrides this with [Keep], [Release], [Unknown] and [Omit]. If it does its work
// in steps, a retry resumes it after a failure; see [Step].
//
// [Do] gives a function the same guarantee, and [Middleware.Intercept] a remote
// call. An [Operator] lists and resolves records. A [Dialect] changes what clients
// see, for example to follow the IETF draft,
// https://datatracker.ietf.org/doc/draft-ietf-httpapi-idempotency-key-header/.
package idempotency
