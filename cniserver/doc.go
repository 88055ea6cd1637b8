// Package cniserver joins a chained CNI plugin to the node agent that does its
// work. [Plugin] is the whole plugin, and [Server] is the agent's end.
//
// The plugin holds no credentials and decides almost nothing. It lets through
// calls that name no pod and pods in excluded namespaces, and asks the agent
// about all others. Without an answer ADD fails, so no pod starts uncaptured,
// while the other commands succeed, so a pod that runs is left alone and can
// always be removed. After an uninstall ADD succeeds too: see [UninstalledSuffix].
//
// Each call is one connection to a root-only Unix socket, carrying one line of
// JSON each way. Fields are only ever added, and unknown ones are ignored, so a
// plugin and an agent of different releases work together.
package cniserver
