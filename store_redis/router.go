package redisstore

import (
	"context"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// A router maps each key to its node, and creates the nodes.
type router struct {
	client          redis.UniversalClient
	cluster         *redis.ClusterClient // nil unless client is or embeds a ClusterClient
	commands        *commandBuilder
	replicaPolicy   replicaPolicy
	lifetimeContext context.Context

	singleNode   *node    // nil in a cluster
	clusterNodes sync.Map // from *redis.Client to *node
}

// addServer creates the node for a primary that New has checked.
func (r *router) addServer(server checkedServer) {
	if r.cluster != nil {
		r.getClusterNode(server.client.(*redis.Client)).replicas.recordInitialInfo(server.info)
		return
	}
	r.singleNode = r.newNode(server.client)
	r.singleNode.replicas.recordInitialInfo(server.info)
}

func (r *router) newNode(client redis.UniversalClient) *node {
	n := &node{router: r, commands: r.commands, client: client, clientRetries: true}
	var queueOptions batch.Options
	if concreteClient, ok := client.(*redis.Client); ok {
		singleAttemptClient := newSingleAttemptClient(concreteClient)
		options := singleAttemptClient.Options()
		n.client = singleAttemptClient
		n.clientRetries = options.MaxRetries > 0
		queueOptions.HonorsDeadline = options.ContextTimeoutEnabled && options.ReadTimeout >= 0
		// go-redis has a pool of 10 connections for pipelines, which overflows into the main pool.
		queueOptions.MaxConcurrency = 8 + min(options.PoolSize/2, 8)
	}
	n.replicas = replicaTracker{
		replicaPolicy: r.replicaPolicy, lifetimeContext: r.lifetimeContext, client: n.client, primaries: map[string]*primaryState{},
	}
	n.queue = batch.New(r.lifetimeContext, n.executeBatch, queueOptions)
	return n
}

// findNode returns the node that owns key.
func (r *router) findNode(ctx context.Context, key *store.Key) (*node, error) {
	if r.cluster == nil {
		return r.singleNode, nil
	}
	client, err := r.cluster.MasterForKey(ctx, r.commands.formatKey(key))
	if err != nil {
		return nil, err
	}
	return r.getClusterNode(client), nil
}

// getClusterNode returns the node for client, and creates it on first use.
func (r *router) getClusterNode(client *redis.Client) *node {
	n, ok := r.clusterNodes.Load(client)
	if !ok {
		n, _ = r.clusterNodes.LoadOrStore(client, r.newNode(client))
	}
	return n.(*node)
}

// findRedirectTarget returns the node at the address op.Redirect or, if there is
// none, the node that owns op.Key.
func (r *router) findRedirectTarget(ctx context.Context, op *batch.Op) (*node, error) {
	if op.Redirect != "" {
		clients, _ := listPrimaries(ctx, r.cluster) // after an error, the key's owner redirects op again
		for _, client := range clients {
			if client.Options().Addr == op.Redirect || client.NodeAddress() == op.Redirect {
				return r.getClusterNode(client), nil
			}
		}
	}
	return r.findNode(ctx, &op.Key)
}

// listScanClients returns a *redis.Client for each primary. A scan needs that type
// for its dedicated connection.
func (r *router) listScanClients(ctx context.Context) ([]*redis.Client, error) {
	if r.cluster != nil {
		return listPrimaries(ctx, r.cluster)
	}
	if client, ok := unwrapClient(r.client).(*redis.Client); ok {
		return []*redis.Client{client}, nil
	}
	return nil, fmt.Errorf("cannot scan through a %T: pass the client that it wraps to New", r.client)
}

// listPrimaries returns a client for each primary in cluster.
func listPrimaries(ctx context.Context, cluster *redis.ClusterClient) (clients []*redis.Client, err error) {
	var mu sync.Mutex
	err = cluster.ForEachMaster(ctx, func(_ context.Context, client *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		clients = append(clients, client)
		return nil
	})
	return clients, err
}
