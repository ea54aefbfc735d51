CFLAGS += -O2 -Wall -Wextra $(shell pkg-config --cflags cpic)
LDLIBS += $(shell pkg-config --libs cpic)

all: ask wordcount
