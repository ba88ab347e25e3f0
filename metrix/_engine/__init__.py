"""How a batch gets into a state: conversion, buffering, placement and compiled programs."""
