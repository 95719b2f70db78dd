module example.org/bbolt-under-power-cuts

go 1.22

require (
	github.com/stretchr/testify v1.8.1
	go.etcd.io/bbolt v1.3.11
	tcmu-mem.invalid/tcmumem v0.0.0
)

require (
	github.com/davecgh/go-spew v1.1.1 // indirect
	github.com/pmezard/go-difflib v1.0.0 // indirect
	golang.org/x/sys v0.4.0 // indirect
	gopkg.in/yaml.v3 v3.0.1 // indirect
)

replace tcmu-mem.invalid/tcmumem => ../
