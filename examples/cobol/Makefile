order: order.cbl
	cobc -x -fstatic-call -I $(shell pkg-config --variable=copydir cpic) $< $(shell pkg-config --libs cpic)
