package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// marker is in everything that a client sends, so that sniff can tell plaintext.
	marker = "probe-payload-in-the-clear"
	// patience bounds one step. Only a lost connection takes this long.
	patience = 60 * time.Second
)

type session struct {
	net.Conn
	r        *bufio.Reader
	greeting string
	sent     int
}

// open connects and makes one exchange. It sends before it reads, so that the
// marker is on the wire even if the server never answers.
func open(address string) (*session, error) {
	conn, err := net.DialTimeout("tcp", address, patience)
	if err != nil {
		return nil, err
	}
	s := &session{Conn: conn, r: bufio.NewReader(conn)}
	if err := s.exchange(); err != nil {
		conn.Close()
		return nil, err
	}
	return s, nil
}

// exchange sends a numbered line and checks its echo, which shows a lost or repeated byte.
func (s *session) exchange() error {
	s.sent++
	line := strings.Repeat(fmt.Sprint(marker, s.sent, " "), 1+s.sent%64) + "\n"
	err := s.SetDeadline(time.Now().Add(patience))
	if err == nil {
		_, err = io.WriteString(s, line)
	}
	if err == nil && s.greeting == "" {
		s.greeting, err = s.r.ReadString('\n')
	}
	if err != nil {
		return err
	}
	echo, err := s.r.ReadString('\n')
	if err == nil && echo != line {
		err = fmt.Errorf("exchange %d came back as %.60q", s.sent, echo)
	}
	return err
}

func call(address string) (greeting string, err error) {
	s, err := open(address)
	if err != nil {
		return "", err
	}
	return s.greeting, s.Close()
}

// reach calls until that works.
func reach(address string) {
	for {
		_, err := call(address)
		if err == nil {
			return
		}
		log.Print(err)
		time.Sleep(200 * time.Millisecond)
	}
}

type loadReport struct {
	Exchanges int      // on held connections
	Opened    int      // new connections that worked
	Broken    int      // held connections that failed
	Refused   int      // new connections that failed
	Errors    []string // the first few
}

// load holds connections, every other one idle until the end, and may open a new
// one ten times a second.
func load(ctx context.Context, address, held string, opens bool) error {
	n, err := strconv.Atoi(held)
	if err != nil {
		return err
	}
	var (
		wg     sync.WaitGroup
		mu     sync.Mutex
		report loadReport
	)
	record := func(good, bad *int, err error) bool {
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			*good++
		} else if *bad++; len(report.Errors) < 10 {
			report.Errors = append(report.Errors, time.Now().Format(time.TimeOnly+".000 ")+err.Error())
		}
		return err == nil
	}
	for i := range n {
		s, err := open(address)
		if err != nil {
			return err
		}
		wg.Go(func() {
			defer s.Close()
			if i%2 == 1 {
				<-ctx.Done()
			}
			repeat(ctx, func() bool { return record(&report.Exchanges, &report.Broken, s.exchange()) })
		})
	}
	fmt.Println("ready")
	if opens {
		repeat(ctx, func() bool {
			_, err := call(address)
			record(&report.Opened, &report.Refused, err)
			return true
		})
	}
	wg.Wait()
	return json.NewEncoder(os.Stdout).Encode(report)
}

// repeat calls step ten times a second while it returns true, and once after ctx ends.
func repeat(ctx context.Context, step func() bool) {
	for last := false; !last; time.Sleep(100 * time.Millisecond) {
		last = ctx.Err() != nil
		if !step() {
			return
		}
	}
}

func get(url string) error {
	resp, err := (&http.Client{Timeout: patience}).Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if _, err := io.Copy(os.Stdout, resp.Body); err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, resp.Status)
	}
	return nil
}
